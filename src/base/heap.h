#pragma once

namespace onnxtrain {

// Gives the system back the small blocks that have been freed, where the C library would keep them.
void release_free_heap();

}  // namespace onnxtrain
