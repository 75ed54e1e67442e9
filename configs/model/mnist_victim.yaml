_target_: advattack.training.classifier.ClassifierTrainingConfig
architecture: mlp
arguments: {widths: [512, 256]}
epochs: 30
weight_decay: 1.0e-4
augment: {shift: 1, rotate: 12, zoom: 0.1}
