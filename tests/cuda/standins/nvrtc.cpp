// Passes every call on to the real NVRTC, at REAL_LIBRARY. Only the cubin is replaced, by what the
// stand-in for the driver needs in order to compile the same source for the host.

#include <elf.h>
#include <nvrtc.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>

#include "kernel_table.hpp"
#include "real_library.hpp"
#include "standin.hpp"

using namespace standin;

struct Program {
    std::string source, image;
};

static std::map<nvrtcProgram, Program> programs;

nvrtcResult nvrtcVersion(int *major, int *minor) { return REAL(nvrtcVersion)(major, minor); }
const char *nvrtcGetErrorString(nvrtcResult result) { return REAL(nvrtcGetErrorString)(result); }
nvrtcResult nvrtcGetNumSupportedArchs(int *count) { return REAL(nvrtcGetNumSupportedArchs)(count); }
nvrtcResult nvrtcGetSupportedArchs(int *architectures) { return REAL(nvrtcGetSupportedArchs)(architectures); }
nvrtcResult nvrtcDestroyProgram(nvrtcProgram *program) { return REAL(nvrtcDestroyProgram)(program); }
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t *size) { return REAL(nvrtcGetProgramLogSize)(program, size); }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char *log) { return REAL(nvrtcGetProgramLog)(program, log); }

nvrtcResult nvrtcCreateProgram(nvrtcProgram *program, const char *source, const char *name, int header_count,
                               const char *const *headers, const char *const *header_names) {
    nvrtcResult result = REAL(nvrtcCreateProgram)(program, source, name, header_count, headers, header_names);
    programs[*program] = {source, ""};
    return result;
}

static nvrtcResult really_compile(nvrtcProgram program, int count, const char *const *options) {
    if (nvrtcResult result = REAL(nvrtcCompileProgram)(program, count, options)) return result;
    size_t size;
    REAL(nvrtcGetProgramLogSize)(program, &size);
    std::string log(size, 0);
    REAL(nvrtcGetProgramLog)(program, log.data());
    if (log.find(".cu(") != log.npos) fail("NVRTC warns about the source: " + log);
    REAL(nvrtcGetCUBINSize)(program, &size);
    std::string cubin(size, 0);
    REAL(nvrtcGetCUBIN)(program, cubin.data());
    require(cubin.starts_with(ELFMAG), "NVRTC gave no machine code");
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char *const *options) {
    std::string architecture, defines, all = REAL_LIBRARY + programs[program].source;
    for (std::string option : std::vector(options, options + count)) {
        all += " " + option;
        if (option.starts_with("-D")) defines += " " + option;
        if (option.starts_with("--gpu-architecture=sm_")) architecture = option.substr(option.find('_') + 1);
    }
    // The real one takes a second, so it sees each source and its options once.
    auto mark = std::filesystem::path(REAL_LIBRARY).parent_path() / "../modules" / (std::to_string(std::hash<std::string>()(all)) + ".accepted");
    if (!exists(mark)) {
        if (nvrtcResult result = really_compile(program, count, options)) return result;
        std::ofstream{mark};
    }
    trace("NVRTC compiled for sm_" + architecture + defines);
    programs[program].image = std::string(IMAGE_MAGIC) + '\0' + architecture + '\0' + defines + '\0' + programs[program].source + '\0';
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t *size) {
    *size = programs.at(program).image.size();
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char *cubin) {
    programs.at(program).image.copy(cubin, std::string::npos);
    return NVRTC_SUCCESS;
}
