"""Operations that any array library has."""
