finetune_library(picture PUBLIC finetune_base
                 PRIVATE finetune_text PkgConfig::png PkgConfig::jpeg PkgConfig::webp PkgConfig::exif)
# Resizing needs vectorised loops, and weights that are rounded as Pillow's are.
target_compile_options(finetune_picture PRIVATE -O3 -ffp-contract=off)
