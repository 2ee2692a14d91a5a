"""The parts of a layer, one kind in each file. `base.Part` says what each must provide."""
