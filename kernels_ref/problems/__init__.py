"""What is to be computed: tensors, oracles, and the only formulas, which give the floor."""
