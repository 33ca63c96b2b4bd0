"""The decoder, the encoder-decoder and the classifier, built from the same blocks."""
