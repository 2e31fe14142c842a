"""What `fuse` does in a step: it follows a layer's output, and joins the layer with what takes it."""
