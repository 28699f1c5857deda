"""From models to directions, scores and the submission file."""
