# The conda package, for rattler-build. It compiles nothing: `./run package` builds first, sets these variables
# and appends the requirements.
package:
  name: shardtune
  version: ${{ env.get("SHARDTUNE_VERSION") }}

build:
  script:
    - '"${{ env.get("SHARDTUNE_ENV") }}/bin/cmake" --install "${{ env.get("SHARDTUNE_BUILD") }}" --prefix "$PREFIX"'
  dynamic_linking:
    # Each library must come from a package that is required, but for the parts of glibc.
    overlinking_behavior: error
    missing_dso_allowlist: [libc.so.6, libdl.so.2, libm.so.6, libpthread.so.0, librt.so.1, ld-linux-x86-64.so.2]

about:
  summary: Fine-tunes language models, sharded over ranks and tolerant of faults, with no Python at run time
  license: Apache-2.0
  license_file: LICENSE
