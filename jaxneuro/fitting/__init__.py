"""One driver that fits every model. It knows the protocol and no particular model."""
