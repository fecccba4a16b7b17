"""What each architecture's files hold: their keys and tensors."""
