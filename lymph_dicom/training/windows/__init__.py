"""Training and evaluation of the window classifiers: the tissue check and the mitosis classifier."""
