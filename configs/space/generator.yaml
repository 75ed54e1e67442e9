# @package _global_
# A latent search's vector goes to the model that `generator=` names, so this space has no settings.
