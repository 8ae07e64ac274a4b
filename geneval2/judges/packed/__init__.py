"""The packed judge: an image and all its questions share one forward pass, with the same scores as the plain one."""
