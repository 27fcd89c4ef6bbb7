#!/usr/bin/env bash
# Tests with the oldest versions of the libraries that pyproject.toml allows, and with the newest.
#
#     pip install uv
#     scripts/test_versions.sh [oldest | newest] [PYTEST ARGUMENTS]
#
# Without a name it tests both. Each set keeps a virtual environment of 6 GB in VERSIONS_ROOT.
set -euo pipefail
cd "$(dirname "$0")/.."
root="${VERSIONS_ROOT:-$PWD/build/versions}"

sets=(oldest newest)
if [[ "${1:-}" =~ ^(oldest|newest)$ ]]; then
    sets=("$1")
    shift
fi
# These are the tests that reach into the libraries. The kernels' own only vary shapes.
[[ $# -gt 0 ]] || set -- tests/{base,cli,codegen,engine,exec,formats,monai,nnunet,ops,torch,volumes}

# The `test` extra pins torch, so the tests' own tools are named here.
tools=(
    dicom2nifti expecttest hypothesis onnxruntime onnxscript pytest pytest-xdist safetensors
    torchvision
)

extras=volumes,dicom,itk,tiff,dask,nnunet

floors() { # Each "name>=version" that a user may be asked to install, as "name==version".
    python3 - << 'END'
import tomllib
with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
ours = ("test", "dev", "examples", "bench")
extras = [each for name, each in project["optional-dependencies"].items() if name not in ours]
for requirement in sum(extras, project["dependencies"]):
    if ">=" in requirement:
        print(requirement.replace(">=", "=="))
END
}

mkdir -p "$root"
status=0
for name in "${sets[@]}"; do
    export VIRTUAL_ENV="$root/$name"
    if [[ $name == oldest ]]; then
        floors > "$root/floors.txt"
        python=3.11 wanted=(--editable ".[$extras,monai]" -r "$root/floors.txt")
        left_out=()
    else # MONAI cannot be imported beside the newest torch. The ordinary suite has its newest.
        python=3.13 wanted=(--editable ".[$extras]" --upgrade)
        left_out=(--ignore-glob "*/test_monai_*")
    fi
    [[ -d "$VIRTUAL_ENV" ]] || uv venv --quiet --python "$python" "$VIRTUAL_ENV"
    uv pip install --quiet "${wanted[@]}" "${tools[@]}"
    uv pip install --quiet --no-deps TotalSegmentator
    uv pip freeze --quiet | grep -Ff <(floors | sed -E 's/[=[].*/==/') | xargs echo "$name:"
    PATH="$VIRTUAL_ENV/bin:$PATH" python -m pytest -q "${left_out[@]}" "$@" || status=1
done
exit "$status"
