"""What `syncbn bench` times, and how. The project's own benchmarks build on the same parts."""
