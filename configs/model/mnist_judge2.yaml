_target_: advattack.training.classifier.ClassifierTrainingConfig
architecture: resnet
arguments: {blocks: 1, width: 12}
epochs: 7
augment: {shift: 1, rotate: 12, zoom: 0.1}
