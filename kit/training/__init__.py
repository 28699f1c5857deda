"""One loop for every model, and the recipes, losses and checkpoints around it."""
