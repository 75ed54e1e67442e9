#!/bin/sh
# make_venv.sh VERSION DIRECTORY: leaves a virtual environment of that Python in DIRECTORY, replacing one of another.
version=$1 directory=$2

# Asked of the interpreter itself, since pyenv's python3 becomes the system's when a version is missing.
has_version() {
    [ "$("$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)" = "$version" ]
}

has_version "$directory/bin/python" && "$directory/bin/python" -m pip --version >/dev/null 2>&1 && exit 0
for python in "python$version" python3 "$(pyenv prefix "$version" 2>/dev/null)/bin/python" \
    "$(uv python find --system "$version" 2>/dev/null)"; do
    if has_version "$python"; then
        exec "$python" -m venv --clear "$directory"
    fi
done
echo "Python $version is needed: get it with 'uv python install $version' or 'pyenv install $version', then repeat." >&2
exit 1
