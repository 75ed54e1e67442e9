_target_: advattack.training.classifier.ClassifierTrainingConfig
architecture: vgg
arguments: {widths: [48, 96, 192], depth: 2}
epochs: 40
batch: 512
learning_rate: 0.2
weight_decay: 1.0e-3
augment: {shift: 3, flip: true, cutout: 0.35}
