"""One module for each kind of systematic effect; `registry` names them."""
