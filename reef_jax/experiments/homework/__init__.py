"""A student sends 72 homework problems to the server, which must learn the style wanted."""
