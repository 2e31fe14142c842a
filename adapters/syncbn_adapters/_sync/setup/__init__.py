"""Finding a layer's group, once for each scope of a job."""
