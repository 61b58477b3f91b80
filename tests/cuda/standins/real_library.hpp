// For a stand-in that passes calls on to NVIDIA's library at the path REAL_LIBRARY.

#pragma once

#include <dlfcn.h>

#include "standin.hpp"

static void *real(const char *name) {
    static void *library = dlopen(REAL_LIBRARY, RTLD_NOW | RTLD_DEEPBIND);
    if (!library) standin::fail(dlerror());
    return dlsym(library, name);
}

#define REAL(name) reinterpret_cast<decltype(&name)>(real(#name))
