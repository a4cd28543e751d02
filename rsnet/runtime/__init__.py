"""What every command stands on: settings, plug-ins, safe writes, the run directory and checkpoints."""
