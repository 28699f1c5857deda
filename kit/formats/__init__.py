"""Other programs' files, imported into a data folder."""
