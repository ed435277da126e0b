"""Operations of neural networks and arrays, written once for every front end."""
