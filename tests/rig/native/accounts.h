// One simulated card's memory, shared among processes through files. gpu.py lists the knobs.

#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

namespace {

constexpr size_t MiB = 1024 * 1024;

std::string env(const char * name) {
    const char * value = std::getenv(name);
    return value ? value : "";
}

size_t env_number(const char * name) { return std::strtoull(env(name).c_str(), nullptr, 10); }

size_t file_number(const std::filesystem::path & path) {
    size_t value = 0;
    std::ifstream(path) >> value;
    return value;
}

// A zombie has given its memory back, so it does not count as alive.
bool alive(const std::string & pid) {
    std::string stat;
    std::getline(std::ifstream("/proc/" + pid + "/stat"), stat);
    return !stat.empty() && stat[stat.rfind(')') + 2] != 'Z';
}

const std::filesystem::path state_dir  = env("SIMGPU_DIR");
const bool                  overcommit = env_number("SIMGPU_OVERCOMMIT");

struct Account {
    int         index;
    std::string name;
    size_t      capacity;
    size_t      held = 0;
    size_t      pool = 0;  // the part of `held` that is scratch memory

    size_t knob(const char * suffix) const { return file_number(state_dir / (name + suffix)) * MiB; }

    size_t held_by_other_processes() const {
        const std::string prefix = name + ".pid.";
        size_t            total  = 0;
        for (const auto & entry : std::filesystem::directory_iterator(state_dir)) {
            const std::string file = entry.path().filename();
            if (file.rfind(prefix, 0) == 0) {
                const std::string pid = file.substr(prefix.size());
                total += pid != std::to_string(getpid()) && alive(pid) ? file_number(entry.path()) : 0;
            }
        }
        return total;
    }

    size_t reported_free() const {
        return capacity - std::min(capacity, held + held_by_other_processes() + knob(".tenant"));
    }

    void publish() const {
        const std::string pid = std::to_string(getpid());
        // Renamed into place, since a reader that met an empty file would see the memory as free.
        for (const auto & [kind, bytes] : {std::pair{".pid.", held}, std::pair{".pool.", pool}}) {
            std::ofstream(state_dir / ("next." + pid)) << bytes;
            std::filesystem::rename(state_dir / ("next." + pid), state_dir / (name + kind + pid));
        }
    }

    bool take(size_t bytes) {
        if (bytes && !overcommit && bytes + knob(".hidden") > reported_free()) {
            return false;
        }
        held += bytes;
        publish();
        return true;
    }

    void release(size_t bytes) {
        held -= bytes;
        publish();
    }
};

std::vector<Account> all_accounts() {
    std::vector<Account> accounts;
    std::istringstream   sizes(env("SIMGPU_MIB"));
    for (std::string mib; std::getline(sizes, mib, ',');) {
        const int index = accounts.size();
        accounts.push_back({index, "SIM" + std::to_string(index), std::stoull(mib) * MiB});
    }
    return accounts;
}

}  // namespace
