_target_: advattack.training.classifier.ClassifierTrainingConfig
architecture: resnet
arguments: {blocks: 1}
epochs: 30
learning_rate: 0.05
augment: {shift: 2}
