package move
