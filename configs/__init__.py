"""Config files. Each defines `get_config()`, which returns an `ml_collections.ConfigDict`."""
