"""`Transformed`: a matrix that is quantized in another basis of its inputs."""
