_target_: advattack.training.classifier.ClassifierTrainingConfig
architecture: all_convolutional
arguments: {widths: [64, 128], depth: 3}
epochs: 50
batch: 512
learning_rate: 0.4
augment: {shift: 3, flip: true, cutout: 0.35}
