_target_: advattack.training.classifier.ClassifierTrainingConfig
architecture: vgg
arguments: {widths: [16, 32, 64]}
epochs: 20
batch: 32
learning_rate: 0.01
augment: {shift: 2}
