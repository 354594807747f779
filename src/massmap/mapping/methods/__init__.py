"""The reconstruction methods. To add one, write a module that defines `METHOD` and list it here."""

# The module of each method. These are strings, so that `massmap --help` imports none of them.
METHOD_MODULES = {
    "ks": "kaiser_squires",
    "iks": "inpainting",
    "wiener": "wiener",
    "mcalens": "mcalens",
    "lognormal": "lognormal",
    "aperture_mass": "aperture_mass",
}
