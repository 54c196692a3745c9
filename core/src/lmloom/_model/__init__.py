"""The model as tensors: embedding, encoder, output layer and projection."""
