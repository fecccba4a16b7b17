"""Planning and allocating GPU and host memory."""
