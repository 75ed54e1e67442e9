_target_: advattack.training.classifier.ClassifierTrainingConfig
architecture: vgg
arguments: {widths: [32, 64, 128], depth: 2}
epochs: 30
learning_rate: 0.05
augment: {shift: 2}
