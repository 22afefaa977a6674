# The wheel's files, for scikit-build-core: the program as the project's build installs it, and what bundle.py staged.
# Compiling is left to that build, whose objects and choice of toolchain the wheel then shares.

cmake_minimum_required(VERSION 3.22)
project(finetune_wheel LANGUAGES NONE)

install(SCRIPT $ENV{FINETUNE_BUILD}/cmake_install.cmake COMPONENT program)
install(DIRECTORY $ENV{FINETUNE_STAGE}/ DESTINATION . USE_SOURCE_PERMISSIONS COMPONENT program)
