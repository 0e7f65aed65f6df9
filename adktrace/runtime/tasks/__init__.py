"""Background tasks, which continue after the turn that started them."""
