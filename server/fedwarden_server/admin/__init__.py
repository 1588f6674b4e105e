"""Operations that create, change and export a run, whichever interface requests them."""
