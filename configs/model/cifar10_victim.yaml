_target_: advattack.training.classifier.ClassifierTrainingConfig
architecture: resnet
arguments: {blocks: 9}
epochs: 60
batch: 512
learning_rate: 0.4
augment: {shift: 3, flip: true, cutout: 0.35}
