"""Other trainers' settings files, read as this recipe's."""
