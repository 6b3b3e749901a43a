"""The stages of `pupilmark label`: input collection, prediction and output."""
