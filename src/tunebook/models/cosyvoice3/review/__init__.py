"""The page on which a person corrects the clips of a `voice` or `prepare` folder."""
