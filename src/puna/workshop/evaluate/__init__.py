"""`puna evaluate`: the accuracy of a model on multiple-choice questions."""
