"""Every field of a segmenter's config, with its default. Other configs are small changes to this one."""

from ml_collections import ConfigDict, FieldReference


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0

    config.data = data = ConfigDict()
    data.fundus = "auto"  # Whether photos have a field of view: auto, yes or no.
    data.foreground = ""  # For ambiguous masks: dark, bright, nonzero, or values such as "2" or "#ff0000,#00ff00".
    data.ignore = FieldReference("", object)  # Label values, such as 255, whose pixels no loss or score counts.
    # Several classes, which may overlap, as in {"artery": "#ff0000,#00ff00", "vein": "#0000ff,#00ff00"}. A model's
    # outputs follow the sorted names.
    data.classes = {}
    data.negatives = ""  # A folder or a pattern of photos that show no structure, and need no label file.
    data.line_width = 0.0  # How many pixels wide an annotation's polylines are drawn.
    data.skip_unlabelled = False  # Leaves out images that have no label, in place of refusing to start.
    data.folds = 0  # 0 keeps the set's own split; k cross-validates over all of its images.
    data.fold = 0  # The fold to hold out.
    data.fold_train_only = False  # Keeps the set's own test images out of the folds, for choosing recipes.
    data.val_fraction = 0.15  # Share of training subjects kept for validation, where the set names none.
    data.split_seed = 0
    data.resident_mb = 1500  # Device memory for images. A larger training set streams.
    data.cache_gb = 20.0  # Disk space for prepared images, in the user's cache folder. Runs share it.
    data.reuse = 1.0  # For a set larger than the cache, how many times its own area is cropped from an image per load.

    config.input = inputs = ConfigDict()
    inputs.mode = "native"  # native, resize, blur, fold, or auto, which picks a scale and fold from the data.
    inputs.scale = 1.0  # Set at most one of scale, size and diameter.
    inputs.size = ()  # (height, width).
    inputs.diameter = 0  # Scales each photo until its field of view is this many pixels wide.
    inputs.max_diameter = 0  # With diameter, a field of view between the two keeps its size, and a wider one shrinks.
    inputs.fold = 2  # In fold mode, the side of the pixel block that becomes channels.
    # How photos are standardised: local, spread, brightness or fixed. auto is fixed for a pretrained encoder, and
    # otherwise local for 8-bit photos and spread for 16-bit.
    inputs.contrast = "auto"
    inputs.labels = "area"  # How labels shrink: by the area covered, to the nearest pixel, or if any pixel is set.
    inputs.grow_back = "probability"  # What grows back to native size: the probability, linearly, or the mask.

    config.model = model = ConfigDict()
    # unet; attention, a residual UNet with gated skips; sides, which fuses side outputs; resnet, a UNet on ResNet-18's
    # encoder; or "module:Class".
    model.name = "unet"
    model.args = {}  # Keyword arguments for a network of your own.
    model.widths = (16, 32, 64, 128, 256)
    model.deep_supervision = False  # A UNet's coarser levels also predict, in training.

    config.augment = augment = ConfigDict()
    augment.flips = True  # Flips, and quarter turns of square crops.
    augment.rotate = False  # Any angle.
    augment.zoom = 1.0  # Largest factor, in and out.
    augment.gain = 0.3  # Contrast is multiplied by 1 ± gain.
    augment.colour = 0.0  # Strength of channel mixing, brightness shifts and uneven light.
    augment.noise = 0.0  # Largest standard deviation of added noise, in units of the image's own.
    augment.shadows = 0.0  # Half of the crops get shadows or stains, which take up to this share of the light.
    augment.label_bias = 0.0  # Share of crops that are centred on the label.
    augment.thin_bias = 0.0  # Share of crops that are centred on a thin structure.
    augment.extra = {}  # Your own, as in {"vignette": {"name": "module:function", "args": {"strength": 0.2}}}.

    config.loss = loss = ConfigDict()
    loss.bce = 1.0
    loss.dice = 1.0
    loss.thin_weight = 1.0  # How many times a thin label pixel counts in BCE.
    loss.skeleton_recall = 0.0
    loss.cl_dice = 0.0
    loss.extra = {}  # Your own, as in {"boundary": {"name": "module:function", "weight": 0.5, "args": {}}}.

    config.train = train = ConfigDict()
    train.steps = 4000
    train.epochs = 0  # If set, the steps are as many as it takes to draw so many crops of each image, on average.
    train.batch = 8  # Over all devices.
    train.crop = 128  # Side, in pixels after resizing (in auto mode, after folding). 0 trains on whole images.
    train.learning_rate = 4e-3  # The peak: a linear warm-up, then a cosine to zero.
    train.warmup = 0.1  # Share of the steps.
    train.weight_decay = 0.01  # For an optimiser that takes a `weight_decay`.
    train.optimizer = "adamw"  # optax's, with b2 = 0.99. Or any "module:function", such as "optax:lion".
    train.optimizer_args = {}  # Its other keyword arguments.
    train.precision = "auto"  # float32, bfloat16, or auto: bfloat16 on accelerators.
    # False normalises each device's crops alone: far fewer collectives, but results then depend on the device count.
    train.sync_batch_norm = True
    train.init_from = ""  # A model to fine-tune. Its network and fold replace this config's.
    train.init_input = "parent"  # Whose input size and contrast a fine-tune uses: parent or config.
    train.init_encoder = ""  # For the resnet network, a safetensors file with timm's or torchvision's ResNet-18.
    # A model to distil, whose probabilities make up this share of each label. In its name and in init_from's, {fold}
    # stands for data.fold, so that a fold is never taught by a model that has learnt its test images.
    train.teacher, train.teacher_share = "", 0.5
    train.validations = 8  # Evenly spaced, the last at the final step.
    train.log_every = 50
    train.save_seconds = 60.0
    train.profile = False  # Writes a profiler trace of a few steps.

    config.eval = evaluation = ConfigDict()
    # Moves the threshold from 0.5 as far as the validation subjects agree that Dice gains.
    evaluation.tune_threshold = True
    evaluation.flips = False  # Averages predictions over four flips.
    # Shrinks a large photo that has no fine detail, and also looks for wide structures in smaller copies of it.
    evaluation.pyramid = False
    evaluation.extra = {}  # Your own metrics, as in {"gaps": {"name": "module:function", "args": {}}}.

    config.lock()  # A misspelt field is then an error at once, but not in the sections whose keys are yours.
    for section in (data.classes, model.args, augment.extra, loss.extra, train.optimizer_args, evaluation.extra):
        section.unlock()
    return config
