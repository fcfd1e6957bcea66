"""From ART's classifier and users' arrays to tensors and a logits function. All ART internals live here."""
