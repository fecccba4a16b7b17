"""What each architecture's files hold: their keys and tensors. To add one, write its file and list it in `registry`."""
