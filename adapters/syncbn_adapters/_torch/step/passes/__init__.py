"""The passes over the activations in torch's operations. The native ones are in the extension."""
