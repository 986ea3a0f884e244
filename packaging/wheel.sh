# shellcheck shell=bash
# Makes the wheel. Sourced by ./run, in the top folder. pip is the one way in: it calls hatch_build.py, which calls
# `./run wheel-contents`.

readonly OLDEST_TORCH=2.11

# use_torch [VERSION]: sets TORCH_VERSION, and ENVIRONMENT to the folder of a Python that has it.
use_torch() {
  local usual file
  usual=$(sed -n 's/^ *- torch==\([0-9.]*\)\.\*$/\1/p' envs/wheel.yml)
  [[ ${1:-$usual} =~ ^([0-9]+\.[0-9]+)(\.[0-9]+)?$ ]] || refuse "wheel takes a version of PyTorch, such as $usual"
  TORCH_VERSION=${BASH_REMATCH[1]}
  printf '%s\n' "$OLDEST_TORCH" "$TORCH_VERSION" | sort --version-sort --check=quiet ||
    refuse "the wheel needs PyTorch $OLDEST_TORCH or later, not $TORCH_VERSION"
  file=build-wheel-$TORCH_VERSION/wheel.yml
  mkdir -p "$(dirname "$file")"
  sed "s/torch==$usual/torch==$TORCH_VERSION/" envs/wheel.yml >"$file"
  find_environment wheel "$file"
}

# make_wheel [VERSION]: prints its path.
make_wheel() {
  use_torch "$@"
  rm -rf build/wheel
  PATH=$USER_PATH "$ENVIRONMENT/bin/python" -m pip wheel --verbose --no-deps --wheel-dir build/wheel . >&2
  printf '%s\n' "$PWD"/build/wheel/shardtune-*.whl
}

# make_wheel_contents VERSION: prints the folder of what the wheel holds beside the Python package.
make_wheel_contents() {
  use_torch "$1"
  local python=$ENVIRONMENT/bin/python
  use_torch_of "$ENVIRONMENT" "build-wheel-$TORCH_VERSION"
  build shardtune
  "$python" packaging/wheel_contents.py --build "$SHARDTUNE_BUILD" --libraries "$SHARDTUNE_ENV" \
    --torch "$TORCH_VERSION" "$SHARDTUNE_BUILD/contents" >&2
  printf '%s\n' "$SHARDTUNE_BUILD/contents"
}
