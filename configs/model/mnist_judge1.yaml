_target_: advattack.training.classifier.ClassifierTrainingConfig
architecture: vgg
arguments: {widths: [16, 32, 64]}
epochs: 15
learning_rate: 0.05
augment: {shift: 1, rotate: 12, zoom: 0.1}
