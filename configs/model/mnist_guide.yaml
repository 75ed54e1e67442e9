_target_: advattack.training.classifier.ClassifierTrainingConfig
architecture: all_convolutional
arguments: {widths: [16, 32], depth: 1}
epochs: 25
augment: {shift: 1, rotate: 12, zoom: 0.1}
