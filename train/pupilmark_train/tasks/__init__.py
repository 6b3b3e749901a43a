"""The loss and the validation metric of each network kind."""
