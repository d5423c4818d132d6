#include "lib/Driver/Linker.h"

#include "lib/Driver/OutputFiles.h"
#include "lld/Common/Driver.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/InterfaceStub/ELFObjHandler.h"
#include "llvm/InterfaceStub/IFSStub.h"
#include "llvm/Object/ELFObjectFile.h"
#include "llvm/Support/FileSystem.h"

LLD_HAS_DRIVER(elf)

using namespace llvm;

static void addNeededLibraries(object::ObjectFile &object,
                               SetVector<StringRef> &libraries) {
  for (const object::SymbolRef &symbol : object.symbols()) {
    StringRef name = cantFail(symbol.getName());
    if (name == "GOMP_parallel")
      libraries.insert("libgomp.so.1");
    if (name == "dlopen" || name == "dlinfo")
      libraries.insert("libdl.so.2");
  }
}

/// Writes a library with a name and no symbols. Linking against it records the
/// dependency, and the loader finds the symbols in the real one.
static Error writeStub(StringRef path, StringRef name, uint16_t machine) {
  ifs::IFSStub stub;
  stub.SoName = name.str();
  stub.Target.Arch = machine;
  stub.Target.Endianness = ifs::IFSEndiannessType::Little;
  stub.Target.BitWidth = ifs::IFSBitWidthType::IFS64;
  return ifs::writeBinaryStub(path, stub);
}

static Error runLinker(ArrayRef<std::string> files, const std::string &output) {
  // The library stays loaded, because OpenMP's idle threads outlive a call.
  std::vector<const char *> arguments = {
      "ld.lld", "-shared",  "-Bsymbolic", "--eh-frame-hdr", "--threads=1",
      "-z",     "nodelete", "-o",         output.c_str()};
  for (const std::string &file : files)
    arguments.push_back(file.c_str());
  std::string messages;
  raw_string_ostream stream(messages);
  if (lld::lldMain(arguments, stream, stream, {{lld::Gnu, &lld::elf::link}})
          .retCode != 0)
    return createStringError("cannot link: " + StringRef(messages).rtrim());
  return Error::success();
}

Expected<std::string> attn::linkSharedLibrary(ArrayRef<std::string> objects) {
  SignalsHeld held;
  SmallString<128> temporary;
  if (std::error_code code = sys::fs::createUniqueDirectory("attn", temporary))
    return createStringError("cannot create a temporary folder: " +
                             code.message());
  scope_exit cleanUp(
      [&] { std::ignore = sys::fs::remove_directories(temporary); });
  auto pathOf = [&](StringRef name) { return (temporary + "/" + name).str(); };

  std::vector<std::string> files;
  SetVector<StringRef> libraries;
  libraries.insert("libm.so.6");
  libraries.insert("libc.so.6");
  uint16_t machine = 0;
  for (StringRef bytes : objects) {
    auto object = object::ELF64LEObjectFile::create({bytes, "kernel.o"});
    if (!object)
      return object.takeError();
    machine = object->getELFFile().getHeader().e_machine;
    addNeededLibraries(*object, libraries);
    files.push_back(pathOf(std::to_string(files.size()) + ".o"));
    if (Error error = writeToOutput(files.back(), [&](raw_ostream &stream) {
          stream << bytes;
          return Error::success();
        }))
      return error;
  }
  for (StringRef library : libraries)
    if (Error error =
            writeStub(files.emplace_back(pathOf(library)), library, machine))
      return error;

  std::string output = pathOf("kernel.so");
  if (Error error = runLinker(files, output))
    return error;
  auto library = MemoryBuffer::getFile(output);
  if (!library)
    return createFileError(output, library.getError());
  return (*library)->getBuffer().str();
}
